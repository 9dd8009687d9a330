// The module spola._core.
#include "python/connection.hpp"
#include "python/exchange.hpp"
#include "python/models.hpp"
#include "python/sparse.hpp"
#include "python/training.hpp"

using namespace spola;
using namespace spola::python;

namespace {

void set_error(const char* kind, const char* message) {
  PyErr_SetObject(nb::module_::import_("spola.group.errors").attr(kind).ptr(), lenient(message).ptr());
}

void translate(const std::exception_ptr& error, void*) {
  try {
    std::rethrow_exception(error);
  } catch (const PeerFailure& failure) {
    set_error("PeerError", failure.what());
  } catch (const Disagreement& disagreement) {
    set_error("MismatchError", disagreement.what());
  } catch (const std::system_error& failure) {
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(failure.code().value(), failure.what()).ptr());
  }
}

}  // namespace

NB_MODULE(_core, m) {
  m.doc() = "Spola's native core.";
  nb::set_leak_warnings(false);  // A process may end with its groups open.
  nb::register_exception_translator(translate);
  bind_types(m);
  bind_connection(m);
  bind_collectives(m);
  bind_fast_path(m);
  bind_exchange(m);
  bind_kernels(m);
  bind_experts(m);
  bind_table(m);
  bind_slots(m);
  bind_decode(m);
  bind_training(m);
}
