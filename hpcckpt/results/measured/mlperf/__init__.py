"""Reads result folders of mlpstorage, MLPerf Storage's own tool. It writes nothing."""
