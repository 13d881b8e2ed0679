"""What the policies are built from.

All their compiled code lies in this folder, since the disk cache notices changes by folder.
"""
