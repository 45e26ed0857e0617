"""What the compiler did to a model, gathered into a report and shown as one page."""
