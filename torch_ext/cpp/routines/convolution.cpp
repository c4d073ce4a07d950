// Convolutions of channels-first images, as weight[output channel, depth] @ patches[depth, pixel] for each group.
#include "blocked.h"
#include "depthwise.h"

namespace kiln {
namespace {

// Its batches are the groups, and its columns run through all images, so that small maps still fill vectors.
struct PatchProduct {
  static constexpr bool may_transpose = false;

  const Team& team;
  const Epilogue& epilogue;
  Patches patches;
  const float* weight;
  int64_t filters, pixels;  // Of one group, and of one image.

  View<float> left(int64_t group) const {
    return {weight + group * filters * patches.depth(), filters, patches.depth(), patches.depth(), 1};
  }

  View<float> source(int64_t group, Range depth, Range columns) const { return patches.source(group, depth, columns); }

  Panels<float> pack(int64_t group, Range depth, Range columns, float* buffer) const {
    return patches.pack(group, depth, columns, buffer);
  }

  void deliver(const Tile& tile) const {
    int64_t image = tile.column / pixels, pixel = tile.column % pixels;
    for (int64_t done = 0, count; done < tile.columns; done += count, ++image, pixel = 0) {
      count = lesser(tile.columns - done, pixels - pixel);
      epilogue.apply(team, epilogue.arguments,
                     {tile.data + done, tile.stride, image, tile.batch * filters + tile.row, tile.rows, pixel, count});
    }
  }
};

}  // namespace

KILN_EXPORT void kiln_convolution(const Team& team, const Convolution& convolution, const Epilogue& epilogue) {
  if (const Depthwise depthwise(convolution); depthwise.suits()) return depthwise.run(team, epilogue);

  const int64_t filters = convolution.output_channels / convolution.groups;
  const int64_t pixels = convolution.height.output * convolution.width.output;
  const PatchProduct product = {team, epilogue, Patches(convolution), convolution.weight, filters, pixels};
  const bool pointwise = product.patches.pointwise();
  const Shape shape = {convolution.groups,
                       filters,
                       product.patches.depth(),
                       convolution.images * pixels,
                       pointwise ? copy_cost : 2 * copy_cost * convolution.width.stride,
                       read_cost / lane_count,
                       false,
                       false};
  BlockedProduct<PatchProduct>(product, shape).run(team, choose_grid(shape, team.size));
}

}  // namespace kiln
