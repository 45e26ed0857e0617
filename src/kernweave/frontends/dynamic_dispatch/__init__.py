"""Graphs in the JSON format of AMD's DynamicDispatch."""
