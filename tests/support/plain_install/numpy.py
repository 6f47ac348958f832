raise ModuleNotFoundError(name="numpy")
