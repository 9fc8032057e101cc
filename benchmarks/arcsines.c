/* The library's short arcsine on an array that fits in the first cache, many times. */
void arcsines(long count, long repeats, const double *restrict p,
              const double *restrict q, const double *restrict x, double *restrict y) {
    for (long repeat = 0; repeat < repeats; repeat++) {
        for (long i = 0; i < count; i++) {
            double u = x[i] * x[i];
            y[i] = x[i] * ((((p[0] * u + p[1]) * u + p[2]) * u + p[3]) * u + p[4]) /
                   ((((u + q[1]) * u + q[2]) * u + q[3]) * u + q[4]);
        }
        __asm__ volatile("" ::: "memory"); /* Or only the last repeat would run. */
    }
}
