"""Sets of maps: CMD files, the mock, splits, scaling and symmetries."""
