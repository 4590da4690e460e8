"""jaxft beside `tabpfn`, in one run, on random weights at TabPFN v2's official size."""
