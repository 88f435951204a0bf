// Compiled once for each vector width, with HRN_ISA and HRN_VECTOR_BYTES set.
#include "linear.h"
#include "many_rows.h"
#include "masked_gradient.h"
#include "one_row.h"

namespace hrnfast::HRN_ISA {

template <class Tile>
static void run_program(const Tables& tree, const Call& call, Task task) {
  Tile tile(tree, call, task);
  if (call.masked_gradient()) return MaskedGradient<Tile>(tile, tree, call).run();
  if (Linear<Tile>::serves(tree, call)) task.answered = Linear<Tile>(tile, tree, call).run();
  if (task.answered != tile.all_rows()) Program<Tile>(tile, tree, call).run(group_of(call));
}

void run(const Tables& tree, const Call& call, const Task& task) {
  if (call.wide())
    return (task.across_rows ? run_program<ManyRows<double>> : run_program<OneRow<double>>)(tree, call, task);
  (task.across_rows ? run_program<ManyRows<float>> : run_program<OneRow<float>>)(tree, call, task);
}

}  // namespace hrnfast::HRN_ISA
