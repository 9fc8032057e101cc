/* The field's usual method, written to be as fast as it can be: Euler steps, with
 * literal loops over I2, I3 and I4 and the symmetry i <= j, for erf and one thread.
 *
 * G is the n x n Gram matrix of [J; A; teacher A; teacher B], in row-major order. */

#include <math.h>
#include <string.h>

static inline double I2(double C12, double d1, double d2) {
    return M_2_PI * asin(C12 / sqrt(d1 * d2));
}

static inline double I3(double C12, double C13, double C23, double d1, double d3) {
    return M_2_PI * (C23 * d1 - C12 * C13) / (d1 * sqrt(d1 * d3 - C13 * C13));
}

/* Sum over a and b of c_a c_b I4(i, j, a, b). What no inner loop changes is hoisted. */
static double I4_sum(int m, double C[m][m], const double *d, const double *c, int i, int j) {
    double C12 = C[i][j], L4 = d[i] * d[j] - C12 * C12, L1[m], total = 0;
    for (int a = 0; a < m; a++)
        L1[a] = L4 * d[a] - C[i][a] * C[i][a] * d[j] - C[j][a] * C[j][a] * d[i]
                + 2 * C12 * C[i][a] * C[j][a];
    for (int a = 0; a < m; a++)
        for (int b = 0; b < m; b++) {
            double L0 = L4 * C[a][b] - C[i][a] * C[i][b] * d[j] - C[j][a] * C[j][b] * d[i]
                        + C12 * (C[i][a] * C[j][b] + C[i][b] * C[j][a]);
            total += c[a] * c[b] * asin(L0 / sqrt(L1[a] * L1[b]));
        }
    return 4 / (M_PI * M_PI * sqrt(L4)) * total;
}

/* Advance G, D and the active head h through one stage, in place. */
void euler(int K, int M, int r, int task, long steps, double dt, double gamma,
           double eta_J, double eta_h, double eta_A, double eta_D,
           double G[K + r + 2 * M][K + r + 2 * M], double D[K][r], double *h,
           const double *v) {
    int n = K + r + 2 * M, m = K + M, teacher = K + r + task * M;
    double EG[m][n], C[m][m], d[m], c[m], F[K][n], S[K][K], L[K + r][K], LS[K];

    for (long step = 0; step < steps; step++) {
        memcpy(EG, G, K * sizeof G[0]);
        memcpy(EG[K], G[teacher], M * sizeof G[0]);
        for (int i = 0; i < K; i++)
            for (int s = 0; s < r; s++)
                for (int z = 0; z < n; z++) EG[i][z] += gamma * D[i][s] * G[K + s][z];
        for (int a = 0; a < m; a++) {
            for (int i = 0; i < K; i++) {
                C[a][i] = EG[a][i];
                for (int s = 0; s < r; s++) C[a][i] += gamma * D[i][s] * EG[a][K + s];
            }
            for (int b = 0; b < M; b++) C[a][K + b] = EG[a][teacher + b];
            d[a] = 1 + C[a][a];
            c[a] = a < K ? h[a] : -v[a - K];
        }

        for (int i = 0; i < K; i++) {
            for (int z = 0; z < n; z++) {
                double total = 0;
                for (int b = 0; b < m; b++)
                    total += c[b] * I3(EG[i][z], C[i][b], EG[b][z], d[i], d[b]);
                F[i][z] = c[i] * total;
            }
            for (int j = i; j < K; j++)
                S[i][j] = S[j][i] = c[i] * c[j] * I4_sum(m, C, d, c, i, j);
            for (int b = 0; b < m; b++) h[i] -= dt * eta_h * c[b] * I2(C[i][b], d[i], d[b]);
        }

        for (int p = 0; p < K + r; p++)
            for (int i = 0; i < K; i++)
                L[p][i] = p < K ? eta_J * (p == i) : eta_A * gamma * D[i][p - K];
        for (int p = 0; p < K + r; p++) {
            memset(LS, 0, sizeof LS);
            for (int i = 0; i < K; i++) {
                if (L[p][i] == 0) continue;
                for (int j = 0; j < K; j++) LS[j] += L[p][i] * S[i][j];
                for (int z = 0; z < n; z++) {
                    G[p][z] -= dt * L[p][i] * F[i][z];
                    G[z][p] -= dt * L[p][i] * F[i][z];
                }
            }
            for (int q = 0; q < K + r; q++)
                for (int j = 0; j < K; j++) G[p][q] += dt * LS[j] * L[q][j];
        }
        for (int i = 0; i < K; i++)
            for (int s = 0; s < r; s++) D[i][s] -= dt * eta_D * gamma * F[i][K + s];
    }
}
