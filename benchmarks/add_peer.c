/* The peer for `ladder.py stream`. */
void add(const float *restrict a, const float *restrict b, float *restrict sum, long count, int threads) {
#pragma omp parallel for schedule(static) num_threads(threads)
  for (long i = 0; i < count; i++) sum[i] = a[i] + b[i];
}
