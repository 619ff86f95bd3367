"""Maps from the unit cube onto a target: charts, their flows and their widened bases."""
