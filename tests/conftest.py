pytest_plugins = [
    "tests.support.isolation",
    "tests.support.stores",
    "tests.support.gcs",
    "pytester",
]
