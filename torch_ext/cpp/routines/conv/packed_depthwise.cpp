// Convolutions with one filter to each channel, over channels-last images. Channels lie along the vectors.
#include "packed_microkernel.h"

namespace kiln {
namespace {

constexpr int block_pixels = 7;  // The maps of most image models are a multiple of it wide.
constexpr int64_t block_channels = 256;

// A few neighbouring pixels of one output row.
struct Block {
  const float* top_left;  // Of their windows' first row inside the image. It may point into the padding.
  Range rows;             // Of the window, which lie inside the image.
  int64_t left;
  Range channels;
  float* sums;
  int64_t sums_stride;
};

// With a `Kernel` of 0, the window's width, stride and dilation are known only at run time.
template <int Kernel, int Stride, bool IsInside, class Read>
KILN_INLINE void convolve_lanes(const PackedGemm& problem, const Block& block, int64_t channel, Read read) {
  const Window& width = problem.width;
  const int64_t tap = channel / panel_width * problem.height.kernel * width.kernel + block.rows.begin * width.kernel;
  const float* weight = static_cast<const float*>(problem.weight) + tap * panel_width + channel % panel_width;
  const int64_t step = problem.pixel_stride, left = block.left, row_step = problem.row_stride * problem.height.dilation;
  const uint64_t columns = width.input;
  Floats sums[block_pixels];
  KILN_UNROLL for (int p = 0; p < block_pixels; ++p) sums[p] = Floats{};
  const float* row = block.top_left + channel;
  for (int64_t i = length(block.rows); i > 0; --i, row += row_step) {
    const auto pixel = [&](const float* at, int64_t x) {
      return IsInside || uint64_t(left + x) < columns ? read(at) : Floats{};
    };
    if constexpr (Kernel > 0) {
      // Each input is loaded once, for all the windows that hold it.
      Floats taps[Kernel];
      KILN_UNROLL for (int j = 0; j < Kernel; ++j, weight += panel_width) taps[j] = load<lane_count>(weight);
      const float* at = row;
      KILN_UNROLL for (int x = 0; x < (block_pixels - 1) * Stride + Kernel; ++x, keep_in_register(at += step)) {
        const Floats input = pixel(at, x);
        KILN_UNROLL for (int p = 0; p < block_pixels; ++p) {
          if (const int j = x - p * Stride; j >= 0 && j < Kernel) sums[p] = fma(input, taps[j], sums[p]);
        }
      }
    } else {
      for (int64_t j = 0; j < width.kernel; ++j, weight += panel_width) {
        const Floats tap = load<lane_count>(weight);
        KILN_UNROLL for (int p = 0; p < block_pixels; ++p) {
          const int64_t x = p * width.stride + j * width.dilation;
          sums[p] = fma(pixel(row + x * step, x), tap, sums[p]);
        }
      }
    }
  }
  float* out = block.sums + channel - block.channels.begin;
  const int64_t stride = block.sums_stride;
  KILN_UNROLL for (int p = 0; p < block_pixels; ++p, out += stride) store(out, sums[p]);
}

template <int Kernel, int Stride>
void convolve_block(const PackedGemm& problem, const Block& block) {
  const Window& width = problem.width;
  const int64_t right = block.left + (block_pixels - 1) * width.stride + (width.kernel - 1) * width.dilation;
  const auto whole = [](const float* at) { return load<lane_count>(at); };
  int64_t channel = block.channels.begin;
  for (; channel + lane_count <= block.channels.end; channel += lane_count) {
    if (block.left >= 0 && right < width.input) {
      convolve_lanes<Kernel, Stride, true>(problem, block, channel, whole);
    } else {
      convolve_lanes<Kernel, Stride, false>(problem, block, channel, whole);
    }
  }
  if (const int count = block.channels.end - channel; count > 0) {
    convolve_lanes<Kernel, Stride, false>(problem, block, channel,
                                          [count](const float* at) { return load<lane_count>(at, count); });
  }
}

auto block_function(const Window& width) {
  const auto is = [&](int kernel, int stride) {
    return width.kernel == kernel && width.stride == stride && width.dilation == 1;
  };
  return is(3, 1)   ? convolve_block<3, 1>
         : is(3, 2) ? convolve_block<3, 2>
         : is(5, 1) ? convolve_block<5, 1>
         : is(5, 2) ? convolve_block<5, 2>
         : is(7, 1) ? convolve_block<7, 1>
                    : convolve_block<0, 0>;
}

}  // namespace

KILN_EXPORT void kiln_packed_depthwise(const Team& team, const PackedGemm& problem, const Epilogue& epilogue) {
  const Window &height = problem.height, &width = problem.width;
  const int64_t channels = problem.output_channels, across = divide_up(width.output, block_pixels);
  const int64_t piece = even_piece(channels, block_channels, line_floats);
  const int64_t run_blocks = block_channels / piece * 2;  // So many go to the epilogue together.
  float* sums[1];
  if (!reserve_buffers(team, {run_blocks * block_pixels * piece}, sums)) return;
  const auto convolve = block_function(width);

  for (const Range share : team.shares(problem.images * height.output * across)) {
    for (int64_t row = share.begin / across; row * across < share.end; ++row) {
      const int64_t top = row % height.output * height.stride - height.padding;
      const Range rows = {top < 0 ? divide_up(-top, height.dilation) : 0,
                          lesser(divide_up(height.input - top, height.dilation), height.kernel)};
      const float* input = problem.input + row / height.output * problem.image_stride +
                           (top + rows.begin * height.dilation) * problem.row_stride;
      const int64_t end = lesser(share.end - row * across, across);
      for (int64_t first = greater(share.begin - row * across, 0); first < end; first += run_blocks) {
        const Range pixels = {first * block_pixels, lesser(lesser(first + run_blocks, end) * block_pixels, width.output)};
        for (int64_t channel = 0; channel < channels; channel += piece) {
          const Range some = {channel, lesser(channel + piece, channels)};
          for (int64_t x = pixels.begin; x < pixels.end; x += block_pixels) {
            const int64_t left = x * width.stride - width.padding;
            convolve(problem, {input + left * problem.pixel_stride, rows, left, some, sums[0] + (x - pixels.begin) * piece,
                               piece});
          }
          epilogue.apply(team, epilogue.arguments,
                         {sums[0], piece, 0, row * width.output + pixels.begin, length(pixels), channel, length(some)});
        }
      }
    }
  }
}

}  // namespace kiln
