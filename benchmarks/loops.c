/* Four of the programs in pairwise.py as plain loops, for OpenMP and the compiler's vectoriser.
   Points come with each coordinate contiguous. */

#include <math.h>

#define SQUARED(i, j) \
  float d0 = y[j] - x[i], d1 = y[m + j] - x[n + i], d2 = y[2 * m + j] - x[2 * n + i]; \
  float squared = d0 * d0 + d1 * d1 + d2 * d2

void forces(int n, int m, const float *x, const float *y, const float *mass, float *out) {
#pragma omp parallel for
  for (int i = 0; i < n; i++) {
    float f0 = 0, f1 = 0, f2 = 0;
#pragma omp simd reduction(+ : f0, f1, f2)
    for (int j = 0; j < m; j++) {
      SQUARED(i, j);
      float r2 = squared + 0.01f, pull = mass[j] / (r2 * sqrtf(r2));
      f0 += d0 * pull, f1 += d1 * pull, f2 += d2 * pull;
    }
    out[3 * i] = f0, out[3 * i + 1] = f1, out[3 * i + 2] = f2;
  }
}

void kernel(int n, int m, const float *x, const float *y, const float *v, float *out) {
#pragma omp parallel for
  for (int i = 0; i < n; i++) {
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (int j = 0; j < m; j++) {
      SQUARED(i, j);
      total += expf(-squared) * v[j];
    }
    out[i] = total;
  }
}

/* Of the sum of (kernel - 1) ** 2, in one pass over the pairs. */
void kernel_gradient(int n, int m, const float *x, const float *y, const float *v, float *out) {
#pragma omp parallel for
  for (int i = 0; i < n; i++) {
    float total = 0, g0 = 0, g1 = 0, g2 = 0;
#pragma omp simd reduction(+ : total, g0, g1, g2)
    for (int j = 0; j < m; j++) {
      SQUARED(i, j);
      float weight = expf(-squared) * v[j];
      total += weight, g0 += d0 * weight, g1 += d1 * weight, g2 += d2 * weight;
    }
    float scale = 4 * (total - 1);
    out[3 * i] = scale * g0, out[3 * i + 1] = scale * g1, out[3 * i + 2] = scale * g2;
  }
}

void nearest(int n, int m, const float *x, const float *y, const float *unused, float *out) {
#pragma omp parallel for
  for (int i = 0; i < n; i++) {
    float least = 3e38f;
#pragma omp simd reduction(min : least)
    for (int j = 0; j < m; j++) {
      SQUARED(i, j);
      least = fminf(least, squared);
    }
    out[i] = least;
  }
}
