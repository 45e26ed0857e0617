"""Writes a model as a graph of AMD's DynamicDispatch ops."""
