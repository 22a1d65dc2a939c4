// Table-driven sums of matrix products, with bias and ReLU. Python writes the tables, so this one kernel is a
// convolution, each of its gradients, and a batched product. See ppmn_fast/_C/products.py.
#pragma once

#include "product.h"

// Row (i, y, x) of a job, x fastest, starts at offset + i * image + y * row + x * column.
struct Walk {
  Index offset, image, row, column;
};

// `source` counts in bytes and `target` in elements.
struct Job {
  Index rows, height, width, columns, bias, first_term, last_term;
  Walk source, target;
};

struct Region {
  Index top, left, height, width;

  bool holds(Index y, Index x) const {
    return (uint64_t(y - top) < uint64_t(height)) & (uint64_t(x - left) < uint64_t(width));
  }
  bool operator==(const Region& other) const { return !std::memcmp(this, &other, sizeof other); }
};

// A term counts for the rows within its `reach`. A job's first term reaches them all, and in int8 each does.
struct Term {
  Index source, offset, depth, weights, panel_words;
  Region reach;
};

struct Products {
  const Job* jobs;
  Index job_count;
  const Term* terms;
  std::vector<Address> sources;
  Index step;
  const Word* weights;
  const float* bias;
  bool relu;
  const RowScale* image_scales;  // in int8
  const ColumnScales* column_scales;
};

template <class T, class Out>
void sum_products(const Products& p, const Out* addend, Out* out, int threads) {
  constexpr Index MOST_ROWS = 384;
  struct Task {
    const Job* job;
    Index first_row, rows, first_panel, last_panel;
  };
  // Tall tasks reuse weights and wide ones reuse rows, but every thread needs several tasks.
  std::vector<Task> tasks;
  for (Index height = MOST_ROWS, width = 16;; width > 1 ? width /= 2 : height /= 2) {
    tasks.clear();
    for (const Job* job = p.jobs; job != p.jobs + p.job_count; ++job) {
      const Index blocks = ceil_div(job->rows, height), panels = ceil_div(job->columns, PANEL);
      for (Index block = 0, row = 0; block < blocks; ++block) {
        const Index rows =
            std::min(ceil_div(job->rows - row, (blocks - block) * PATCH_ROWS) * PATCH_ROWS, job->rows - row);
        for (Index panel = 0; panel < panels; panel += width)
          tasks.push_back({job, row, rows, panel, std::min(panel + width, panels)});
        row += rows;
      }
    }
    if (threads == 1 || Index(tasks.size()) >= (height > 96 ? 16 : 2) * threads || height <= 24) break;
  }

  parallel_for(tasks.size(), threads, MOST_ROWS * PANEL * sizeof(float), [&](Index number, void* scratch) {
    const Task task = tasks[number];
    const Job job = *task.job;
    auto* sums = static_cast<float*>(scratch);
    const Word *rows[MOST_ROWS], *reached[MOST_ROWS];
    Index targets[MOST_ROWS];
    RowScale row_scales[MOST_ROWS];
    int ys[MOST_ROWS], xs[MOST_ROWS], places[MOST_ROWS];
    Index x = task.first_row % job.width, y = task.first_row / job.width % job.height,
          i = task.first_row / job.width / job.height;
    for (Index r = 0; r < task.rows; ++r) {
      const auto place = [&](const Walk& walk) {
        return walk.offset + i * walk.image + y * walk.row + x * walk.column;
      };
      rows[r] = reinterpret_cast<const Word*>(p.sources[0] + place(job.source));
      if constexpr (IS_INT8<T>) row_scales[r] = p.image_scales[i];
      targets[r] = place(job.target), ys[r] = y, xs[r] = x;
      if (++x == job.width) x = 0, ++y;
      if (y == job.height) y = 0, ++i;
    }
    std::vector<Run> runs;
    const Term *begin = p.terms + job.first_term, *end = p.terms + job.last_term;
    for (Index panel = task.first_panel; panel < task.last_panel; ++panel) {
      const auto weights = [&](const Term* term, Index panel) {
        return p.weights + term->weights + panel * term->panel_words;
      };
      const Index column = panel * PANEL, left = job.columns - column;
      if (begin == end) std::fill_n(sums, task.rows * PANEL, 0.f);
      // Each term passes over all its rows at once, so a task reads every weight once and multiplies no padding.
      for (const Term *first = begin, *term = begin; first != end; first = term) {
        const Region reach = first->reach;
        for (runs.clear(); term != end && term->reach == reach; ++term) {
          const Index apart = Index(p.sources[term->source] - p.sources[0]) / Index(sizeof(Word));
          add_runs(runs, apart + term->offset, p.step, term->depth, weights(term, panel));
        }
        const Word* next = term != end ? weights(term, panel) : weights(begin, panel + 1);
        if (first == begin) {
          multiply<T>({rows, task.rows, p.step, row_scales}, runs, {sums, left}, next, p.column_scales + panel);
          continue;
        }
        Index count = 0;
        for (Index r = 0; r < task.rows; ++r)
          reached[count] = rows[r], places[count] = r, count += reach.holds(ys[r], xs[r]);
        if (count) multiply<T>({reached, count, p.step}, runs, {sums, left, false, places}, next);
      }

      const bool clip = p.relu;
      Floats bias[PANEL / LANES] = {};
      for (int c = 0; p.bias && c < PANEL; c += LANES) bias[c / LANES] = load(p.bias + job.bias + column + c, left - c);
      const auto finish = [&](Index count) INLINE_LAMBDA {
        for (Index r = 0; r < task.rows; ++r) {
          const Index target = targets[r] + column;
          UNROLLED for (int c = 0; c < count; c += LANES) {
            Floats value = load(sums + r * PANEL + c) + bias[c / LANES];
            if (addend) value += load(addend + target + c, count - c);
            store(out + target + c, clip ? relu(value) : value, count - c);
          }
        }
      };
      left >= PANEL ? finish(PANEL) : finish(left);  // a whole panel has no test in its loop
    }
  });
}
