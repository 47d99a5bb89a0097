"""Pipeline parallelism: running one stage of a model's own forward."""
