"""The function under test, behind one calling convention."""
