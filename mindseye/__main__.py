"""`mindseye STAGE ...` is `python STAGE.py ...`."""

import runpy
import sys

STAGES = {
    "illustrate": "an article -> an illustrated page",
    "prepare": "a data set -> rows",
    "render": "rows -> pictures",
    "features": "pictures or captions -> an array",
    "pretrain_mapper": "captioned pictures -> iNLG's mapper",
    "finetune": "rows and their features -> a picture-guided writer",
    "generate": "a writer -> texts",
    "wit_finetune": "paragraphs and their captions -> GILL",
    "wit_images": "long texts -> pictures",
    "retrieve": "texts -> the nearest of your photographs",
    "imagine": "a typed sentence -> a writer's picture and text",
    "metrics": "texts or pictures -> scores",
    "report": "scores -> a page",
}


def main() -> None:
    stage = sys.argv.pop(1).removesuffix(".py").replace("-", "_") if len(sys.argv) > 1 else "_h"
    if stage in ("_h", "__help"):
        print("usage: mindseye STAGE [--help] ...\n", *(f"  {name:17}{job}" for name, job in STAGES.items()), sep="\n")
    elif stage in STAGES:
        runpy.run_module(f"mindseye.{stage}", run_name="__main__", alter_sys=True)
    else:
        sys.exit(f"{stage}: no such stage; choose from {', '.join(STAGES)}")


if __name__ == "__main__":
    main()
