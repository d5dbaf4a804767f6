"""What `cluster_infer` and `gan` share: storage, moments, training, devices and progress."""
