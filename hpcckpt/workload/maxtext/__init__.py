"""The arrays in the checkpoint of a MaxText model."""
