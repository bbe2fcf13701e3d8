"""The papers' networks and the pretrained ones around them. This is the package to read beside the scripts."""
