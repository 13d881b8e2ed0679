"""What every process runs to look rows up."""
