"""The calculator against simulation, DoubleML and a finer quadrature."""
