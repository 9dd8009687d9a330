"""Which blocks move from which rank to which. Pure: no process group is needed."""
