"""What differs between platforms: bounds, prices, and what their compilers do well."""
