"""Exports a module as an ONNX model. save.py is the entry point.

The model is traced with a symbol for each dynamic axis and lowered to ONNX (lowering.py), which writes each size as
arithmetic on the inputs' shapes (size_arithmetic.py). A trace is right in the region of sizes that its guards admit
(regions.py). Sizes outside it get traces of their own (branches.py), and the file fails at all others (dispatch.py).
"""
