// The kernels of a training step. They are bound in a file of their own, which compiles beside the module's.
#pragma once

#include "python/addresses.hpp"

namespace spola::python {

void bind_training(nb::module_& m);

}  // namespace spola::python
