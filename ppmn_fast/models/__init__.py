"""MC-PPMN, its trunks, and its form for inference."""
