"""Training the GAN: a pure step, and the host-side loop that validates, saves and resumes."""
