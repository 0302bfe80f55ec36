"""Where each host calls the pipeline."""
