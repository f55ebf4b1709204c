"""A model's whole way from columns to answers, as an ONNX graph."""
