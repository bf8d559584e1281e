"""What every layer uses, and none of it particular to GAR."""
