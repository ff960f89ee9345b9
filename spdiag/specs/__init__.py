"""Know: models, parallel layouts, GPUs, links, kernels and engines."""
