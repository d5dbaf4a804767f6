"""Galaxy cluster profiles: emulation, stacking and inference."""
