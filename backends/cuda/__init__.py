"""The GPU back end: bound loops become launches, compiled to PTX or run on a simulator."""
