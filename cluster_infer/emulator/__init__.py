"""A Gaussian-process emulator of profiles, with noise shared by paired simulations."""
