"""Matrix products, convolutions and recurrent layers."""
