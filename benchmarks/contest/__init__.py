"""The parts of `side_by_side.py`. `overheads.py` shares its measure of the machine."""
