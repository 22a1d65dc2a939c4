"""The definition of MC-PPMN, its options and its file."""
