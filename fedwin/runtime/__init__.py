"""How messages travel. The only code that touches Flower's internals."""
