import subprocess
import sys


def test_importing_estimators_does_not_import_sklearn_inspection():
    program = "import sys, jaxft.estimators; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "jaxft.estimators" in modules
    assert "sklearn.inspection" not in modules
