"""`kernweave explain`: a report of what the compiler did to a model, shown as one HTML page."""
