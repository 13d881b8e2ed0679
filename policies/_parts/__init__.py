"""What the policies are built from."""
