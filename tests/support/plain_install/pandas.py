raise ModuleNotFoundError(name="pandas")
