"""The Zarr store: writing, reading and the writer's lease."""
