// Sliding-window histograms. A block makes a grid of windows: it stages the pixels, counts each 4x4 cell in one
// thread with eight one-byte counters to a 64-bit word, and adds four cells for each window.
// The launcher defines RADIUS, ROWS, COLUMNS, THREADS and OUTPUT (0 float32, 1 float16, 2 bfloat16). It needs no
// header.
typedef unsigned long long u64;
typedef long long i64;

constexpr int HALO = 4;  // SILTP neighbours this near are staged too; farther ones are read where they lie
constexpr int CELL_ROWS = ROWS + 1, CELL_COLUMNS = COLUMNS + 1;
constexpr int TALL = 4 * CELL_ROWS + 2 * HALO, WIDE = 4 * CELL_COLUMNS + 2 * HALO;
static_assert(CELL_ROWS * CELL_COLUMNS <= THREADS, "a thread for each cell");

struct alignas(16) Four {
  unsigned lane[4];
};

struct Picture {
  const unsigned char* pixels;
  int height, width;
  i64 channel_stride, row_stride, column_stride;

  // The bytes R, G, B and gray of the nearest pixel inside.
  __device__ unsigned at(int y, int x) const {
    const unsigned char* p =
        pixels + min(max(y, 0), height - 1) * row_stride + min(max(x, 0), width - 1) * column_stride;
    const unsigned r = p[0], g = p[channel_stride], b = p[2 * channel_stride];
    return r | g << 8 | b << 16 | (77 * r + 150 * g + 29 * b + 128) >> 8 << 24;
  }
};

// floor(8 * part / whole) for whole <= 1530. The half keeps the float quotient well away from every integer.
__device__ int eighth(int part, int whole) { return __fdividef(8 * part + 0.5f, max(whole, 1)); }

// Counters of 4 bits, which hold the 8 pixels of half a cell.
struct Votes {
  unsigned color[6];
  u64 texture;

  __device__ void add(unsigned pixel, const unsigned (&neighbours)[4]) {
    const int r = pixel & 255, g = pixel >> 8 & 255, b = pixel >> 16 & 255, gray = pixel >> 24;
    const int value = max(r, max(g, b)), spread = value - min(r, min(g, b));
    int turn = r == value ? g - b : g == value ? 2 * spread + b - r : 4 * spread + r - g;
    turn += turn < 0 ? 6 * spread : 0;
    const int bins[6] = {r >> 5, g >> 5, b >> 5, eighth(turn, 6 * spread), min(eighth(spread, value), 7), value >> 5};
    for (int plane = 0; plane < 6; ++plane) color[plane] += 1u << 4 * bins[plane];
    unsigned code = 0;
    for (int k = 3; k >= 0; --k) {
      const int neighbour = 10 * (neighbours[k] >> 24);
      code = 3 * code + (neighbour < 7 * gray) + 2 * (neighbour > 13 * gray);
    }
    texture += 1ull << 4 * (code * 16 / 81);
  }

  // A plane's counters as bytes: even bins in the low word, odd bins in the high one.
  __device__ u64 bytes(int plane) const {
    const unsigned nibbles = plane < 6 ? color[plane] : unsigned(texture >> 32 * (plane & 1));
    return (nibbles & 0x0f0f0f0f) | u64(nibbles >> 4 & 0x0f0f0f0f) << 32;
  }
};

// The bits of count / 64. It has at most 7 significant bits, so dropping the rest converts it exactly.
__device__ unsigned encoded(u64 counts, int bin) {
  const unsigned bits = __float_as_uint(float(unsigned(counts >> (8 * (bin / 2) + 32 * (bin % 2))) & 255) * (1.f / 64));
  return OUTPUT == 0 ? bits : OUTPUT == 2 ? bits >> 16 : max(int(bits >> 13) - (112 << 10), 0);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    color_texture_maps(const unsigned char* images, Four* maps, i64 height, i64 width, i64 image_stride,
                       i64 channel_stride, i64 row_stride, i64 column_stride) {
  __shared__ Four pixels[TALL][WIDE / 4];
  __shared__ u64 cells[CELL_ROWS * CELL_COLUMNS][9];  // the ninth word spreads the cells over the banks
  const int rows = height / 4, columns = width / 4, thread = threadIdx.x;
  const unsigned across = (columns + COLUMNS - 1) / COLUMNS, down = (rows + ROWS - 1) / ROWS;
  const i64 image = blockIdx.x / (across * down);
  const int first_row = blockIdx.x / across % down * ROWS, first_column = blockIdx.x % across * COLUMNS;
  const int top = 4 * first_row - 2, left = 4 * first_column - 2;
  const Picture picture{
      images + image * image_stride, int(height), int(width), channel_stride, row_stride, column_stride};

#pragma unroll 4
  for (int i = thread; i < TALL * WIDE; i += THREADS)
    pixels[i / WIDE][i % WIDE / 4].lane[i % 4] = picture.at(top - HALO + i / WIDE, left - HALO + i % WIDE);
  __syncthreads();

  if (thread < CELL_ROWS * CELL_COLUMNS) {
    const int cell_row = thread / CELL_COLUMNS, cell_column = thread % CELL_COLUMNS;
    constexpr int NEAR = RADIUS <= HALO ? RADIUS : 0;
    u64 counts[8] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Votes votes = {};
#pragma unroll
      for (int dy = 2 * half; dy < 2 * half + 2; ++dy) {
        const int row = HALO + 4 * cell_row + dy, y = top + 4 * cell_row + dy;
        const Four line[3] = {pixels[row][cell_column], pixels[row][cell_column + 1], pixels[row][cell_column + 2]};
        const Four above = pixels[row - NEAR][cell_column + 1], below = pixels[row + NEAR][cell_column + 1];
#pragma unroll
        for (int dx = 0; dx < 4; ++dx) {
          const int x = left + 4 * cell_column + dx, after = 4 + dx + NEAR, before = 4 + dx - NEAR;
          if (y < 0 || y >= picture.height || x < 0 || x >= picture.width) continue;
          if (NEAR)
            votes.add(line[1].lane[dx], {line[after / 4].lane[after % 4], above.lane[dx],
                                         line[before / 4].lane[before % 4], below.lane[dx]});
          else
            votes.add(line[1].lane[dx], {picture.at(y, x + RADIUS), picture.at(y - RADIUS, x),
                                         picture.at(y, x - RADIUS), picture.at(y + RADIUS, x)});
        }
      }
      for (int plane = 0; plane < 8; ++plane) counts[plane] += votes.bytes(plane);
    }
    for (int plane = 0; plane < 8; ++plane) cells[thread][plane] = counts[plane];
  }
  __syncthreads();

  // A thread writes 16 bytes, and a warp 512 adjacent ones.
  constexpr int PARTS = OUTPUT == 0 ? 16 : 8;
  for (int i = thread; i < ROWS * COLUMNS * PARTS; i += THREADS) {
    const int part = i % PARTS, row = i / PARTS / COLUMNS, column = i / PARTS % COLUMNS;
    if (first_row + row >= rows || first_column + column >= columns) continue;
    const int plane = part * 8 / PARTS, at = row * CELL_COLUMNS + column;
    const u64 sum =
        cells[at][plane] + cells[at + 1][plane] + cells[at + CELL_COLUMNS][plane] + cells[at + CELL_COLUMNS + 1][plane];
    Four out;
    for (int k = 0; k < 4; ++k)
      out.lane[k] =
          OUTPUT == 0 ? encoded(sum >> 16 * (part % 2), k) : encoded(sum, 2 * k) | encoded(sum, 2 * k + 1) << 16;
    maps[((image * rows + first_row + row) * columns + first_column + column) * PARTS + part] = out;
  }
}
