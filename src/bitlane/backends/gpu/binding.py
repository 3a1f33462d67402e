"""NVIDIA's and AMD's Python bindings, which differ in little but a prefix."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from bitlane.errors import BitlaneError

if TYPE_CHECKING:
    from bitlane.backends.gpu.driver import Driver


class Binding:
    """`binding.Name(...)` calls the vendor's function that NVIDIA calls Name, and returns its results or raises."""

    def __init__(self, module: Any, prefix: str, complaint: str, **renamed: str) -> None:
        """`complaint` has a {} for the status."""
        self._module, self._prefix, self._complaint, self._renamed = module, prefix, complaint, renamed

    def unchecked(self, name: str) -> Any:
        """The function as it is: it returns a status, and then its results."""
        return getattr(self._module, self._prefix + self._renamed.get(name, name))

    def check(self, returned: tuple[Any, ...]) -> Any:
        if returned[0]:
            raise BitlaneError(self._complaint.format(returned[0].name))
        return returned[1] if len(returned) == 2 else returned[1:]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = self.unchecked(name)

        def checked(*arguments: object) -> Any:
            try:
                return self.check(function(*arguments))
            except RuntimeError as error:  # a binding looks for its library, and the function in it, only now
                raise BitlaneError(self._complaint.format(repr(str(error).partition("\n")[0]))) from None

        vars(self)[name] = checked
        return checked


class Owner:
    """Gives a handle back to the driver when it is dropped."""

    def __init__(self, device: "Driver", release: str, handle: Any) -> None:
        def finalize() -> None:
            with device:
                device.api.unchecked(release)(handle)

        self.handle = handle
        weakref.finalize(self, finalize).atexit = False
