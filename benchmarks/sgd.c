/* One run of online SGD on the two-task LoRA problem, for erf and one thread.
 *
 * Written to be fast: normals come from a ziggurat of 256 layers on xoshiro256++, the
 * loops over N vectorise, and a stage touches only the rows that it needs. */

#include <math.h>
#include <stdint.h>
#include <stdlib.h>

#define LAYERS 256
#define TAIL 3.6541528853610088
#define LAYER_AREA 0.00492867323399

static double edge[LAYERS + 1], height[LAYERS + 1];

static inline uint64_t rotate(uint64_t x, int by) { return x << by | x >> (64 - by); }

static inline uint64_t next(uint64_t s[4]) {
    uint64_t result = rotate(s[0] + s[3], 23) + s[0], shifted = s[1] << 17;
    s[2] ^= s[0], s[3] ^= s[1], s[1] ^= s[2], s[0] ^= s[3];
    s[2] ^= shifted, s[3] = rotate(s[3], 45);
    return result;
}

static inline double uniform(uint64_t s[4]) { return ((int64_t)(next(s) >> 11) + 0.5) * 0x1p-53; }

static void build_ziggurat(void) {
    edge[0] = LAYER_AREA / exp(-TAIL * TAIL / 2), edge[1] = TAIL, edge[LAYERS] = 0;
    for (int i = 2; i < LAYERS; i++)
        edge[i] = sqrt(-2 * log(LAYER_AREA / edge[i - 1] + exp(-edge[i - 1] * edge[i - 1] / 2)));
    for (int i = 0; i <= LAYERS; i++) height[i] = exp(-edge[i] * edge[i] / 2);
}

static inline double normal(uint64_t s[4]) {
    for (;;) {
        uint64_t bits = next(s);
        int layer = bits % LAYERS;
        double x = ((int64_t)bits >> 11) * 0x1p-52 * edge[layer], beyond;
        if (__builtin_expect(fabs(x) < edge[layer + 1], 1)) return x;
        if (layer == 0) {
            do beyond = -log(uniform(s)) / TAIL;
            while (-2 * log(uniform(s)) < beyond * beyond);
            return copysign(TAIL + beyond, x);
        }
        double y = height[layer] + uniform(s) * (height[layer + 1] - height[layer]);
        if (y < exp(-x * x / 2)) return x;
    }
}

static inline double dot(long N, const double *restrict w, const double *restrict x) {
    double lanes[16] = {0}, total = 0; /* Separate sums hide the latency of adding. */
    long n = 0;
    for (; n + 16 <= N; n += 16)
        for (int lane = 0; lane < 16; lane++) lanes[lane] += w[n + lane] * x[n + lane];
    for (; n < N; n++) total += w[n] * x[n];
    for (int lane = 0; lane < 16; lane++) total += lanes[lane];
    return total;
}

static inline void subtract(long N, double *restrict w, double push, const double *restrict x) {
    for (long n = 0; n < N; n++) w[n] -= push * x[n];
}

/* With gamma = 0, J and h train. Otherwise A, D and h do. */
void sgd(long N, int K, int M, int rank, long steps, double gamma, double eta,
         double J[K][N], double A[rank][N], double D[K][rank], double *h,
         double B[M][N], const double *v, uint64_t *generator) {
    double *x = malloc(N * sizeof *x), scale = 1 / sqrt(N), z[rank], g[K], delta[K];
    uint64_t s[4] = {generator[0], generator[1], generator[2], generator[3]};
    int adapter = gamma != 0 ? rank : 0;
    build_ziggurat();
    for (long step = 0; step < steps; step++) {
        for (long n = 0; n < N; n++) x[n] = normal(s);
        double mistake = 0;
        for (int m = 0; m < M; m++) mistake -= v[m] * erf(dot(N, B[m], x) * scale * M_SQRT1_2);
        for (int a = 0; a < adapter; a++) z[a] = dot(N, A[a], x) * scale;
        for (int k = 0; k < K; k++) {
            double u = dot(N, J[k], x) * scale;
            for (int a = 0; a < adapter; a++) u += gamma * D[k][a] * z[a];
            g[k] = erf(u * M_SQRT1_2);
            delta[k] = h[k] * sqrt(M_2_PI) * exp(-u * u / 2);
            mistake += h[k] * g[k];
        }
        for (int k = 0; k < K; k++) {
            delta[k] *= mistake;
            h[k] -= eta / N * mistake * g[k];
            if (!adapter) subtract(N, J[k], eta * scale * delta[k], x);
        }
        for (int a = 0; a < adapter; a++) {
            double push = 0;
            for (int k = 0; k < K; k++) {
                push += D[k][a] * delta[k];
                D[k][a] -= eta / N * gamma * delta[k] * z[a];
            }
            subtract(N, A[a], eta * scale * gamma * push, x);
        }
    }
    for (int i = 0; i < 4; i++) generator[i] = s[i];
    free(x);
}
