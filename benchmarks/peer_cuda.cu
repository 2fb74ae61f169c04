// The workloads as hand-written CUDA C++. Each kernel takes its sizes, then its inputs, then its results.
#define IN(T) const T* __restrict__
#define OUT(T) T* __restrict__

constexpr int BLOCK = 128;
enum State { IDLE, ARMED, FIRING, RESTING };

__device__ int item() { return blockIdx.x * blockDim.x + threadIdx.x; }

__global__ void mandelbrot(int rows, int columns, IN(float) xs, IN(float) ys, OUT(int) out) {
    int j = item(), i = blockIdx.y * blockDim.y + threadIdx.y;
    if (i >= rows || j >= columns) return;
    float cx = xs[j], cy = ys[i], x = 0, y = 0;
    int steps = 0;
    for (; steps < 256 && x * x + y * y <= 4; steps++) {
        float next = x * x - y * y + cx;
        y = 2 * x * y + cy;
        x = next;
    }
    out[i * columns + j] = steps;
}

__global__ void kepler(int n, IN(float) means, IN(float) es, OUT(float) out) {
    int i = item();
    if (i >= n) return;
    float mean = means[i], e = es[i], anomaly = mean + e * sinf(mean);
    for (int k = 0; k < 50; k++) {
        float sine, cosine;
        sincosf(anomaly, &sine, &cosine);
        float step = (anomaly - e * sine - mean) / (1 - e * cosine);
        anomaly -= step;
        if (fabsf(step) < 1e-5f) break;
    }
    out[i] = anomaly;
}

// A thread moves four elements of its row at a time, so that it uses more of each sector that it touches.
union Four {
    float4 all;
    float at[4];
};

__device__ Four four(IN(float) row, int k) { return {*reinterpret_cast<const float4*>(row + k)}; }

__global__ void tridiagonal(int n, IN(float) a, IN(float) b, IN(float) c, IN(float) d, OUT(float) x) {
    constexpr int N = 128;
    if (item() >= n) return;
    int row = item() * N;
    float uppers[N], sides[N], upper = 0, side = 0;
    for (int k = 0; k < N; k += 4) {
        Four as = four(a, row + k), bs = four(b, row + k), cs = four(c, row + k), ds = four(d, row + k);
        for (int m = 0; m < 4; m++) {
            float scale = 1 / (bs.at[m] - as.at[m] * upper);
            uppers[k + m] = upper = cs.at[m] * scale;
            sides[k + m] = side = (ds.at[m] - as.at[m] * side) * scale;
        }
    }
    float last = 0;
    for (int k = N - 4; k >= 0; k -= 4) {
        Four xs;
        for (int m = 3; m >= 0; m--) xs.at[m] = last = sides[k + m] - uppers[k + m] * last;
        *reinterpret_cast<float4*>(x + row + k) = xs.all;
    }
}

__global__ void time_warp(int n, IN(float) x, IN(float) y, OUT(float) out) {
    constexpr int N = 96;
    int pair = item();
    if (pair >= n) return;
    float row[N], own[N], infinity = __int_as_float(0x7f800000);
#pragma unroll
    for (int j = 0; j < N; j++) row[j] = infinity, own[j] = y[pair * N + j];
    for (int i = 0; i < N; i++) {
        float sample = x[pair * N + i], left = infinity, corner = i ? infinity : 0;
#pragma unroll
        for (int j = 0; j < N; j++) {
            float d = sample - own[j], above = row[j];
            row[j] = left = d * d + fminf(fminf(corner, above), left);
            corner = above;
        }
    }
    out[pair] = row[N - 1];
}

__global__ void ode(int n, IN(float) xs, IN(float) vs, IN(float) mus, OUT(float) out_x, OUT(float) out_v) {
    int i = item();
    if (i >= n) return;
    float x = xs[i], v = vs[i], mu = mus[i], h = 0.01f;
    auto slope = [mu](float x, float v) { return make_float2(v, mu * (1 - x * x) * v - x); };
    for (int step = 0; step < 1000; step++) {
        float2 k1 = slope(x, v);
        float2 k2 = slope(x + h / 2 * k1.x, v + h / 2 * k1.y);
        float2 k3 = slope(x + h / 2 * k2.x, v + h / 2 * k2.y);
        float2 k4 = slope(x + h * k3.x, v + h * k3.y);
        x += h / 6 * (k1.x + 2 * (k2.x + k3.x) + k4.x);
        v += h / 6 * (k1.y + 2 * (k2.y + k3.y) + k4.y);
    }
    out_x[i] = x, out_v[i] = v;
}

// Eight threads share a row, which has twenty entries on average.
__global__ void csr_matvec(
    int n, IN(int) starts, IN(int) columns, IN(float) values, IN(float) x, OUT(float) out
) {
    int row = item() / 8, lane = item() % 8;
    float total = 0;
    if (row < n)
        for (int k = starts[row] + lane; k < starts[row + 1]; k += 8) total += values[k] * x[columns[k]];
    for (int distance = 4; distance; distance /= 2) total += __shfl_down_sync(~0u, total, distance);
    if (row < n && lane == 0) out[row] = total;
}

__global__ void pair_potential(int n, int m, IN(float) p, IN(float) points, OUT(float) out) {
    __shared__ float4 tile[BLOCK];
    int t = threadIdx.x, own = 3 * min(item(), n - 1);  // threads past the end still fill the tiles
    float x = p[own], y = p[own + 1], z = p[own + 2], total = 0;
    for (int start = 0; start < m; start += BLOCK) {
        int at = 3 * min(start + t, m - 1), count = min(BLOCK, m - start);
        tile[t] = make_float4(points[at], points[at + 1], points[at + 2], 0);
        __syncthreads();
#pragma unroll 8
        for (int j = 0; j < count; j++) {
            float dx = x - tile[j].x, dy = y - tile[j].y, dz = z - tile[j].z;
            total += rsqrtf(dx * dx + dy * dy + dz * dz + 0.01f);
        }
        __syncthreads();
    }
    if (item() < n) out[item()] = total;
}

__global__ void recurrence(int n, IN(float) a, IN(float) x, OUT(float) out) {
    float state = 0;
#pragma unroll 32
    for (int t = 0; t < n; t++) out[t] = state = a[t] * state + x[t];
}

template <typename T>
__global__ void interpolate(int n, int m, IN(T) xs, IN(T) knots, IN(T) values, OUT(T) out) {
    if (item() >= n) return;
    T x = xs[item()];
    int low = 0, high = m - 1;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        if (knots[middle] <= x) low = middle;
        else high = middle;
    }
    T t = (x - knots[low]) / (knots[high] - knots[low]);
    out[item()] = values[low] + t * (values[high] - values[low]);
}

template <typename T, typename Count>
__global__ void pulses(int n, int samples, IN(T) signals, OUT(Count) counts, OUT(T) areas) {
    int i = item(), count = 0, wait = 0;
    if (i >= n) return;
    State state = IDLE;
    T area = 0;
#pragma unroll 8
    for (int t = 0; t < samples; t++) {
        T x = signals[i * samples + t];
        if (state == IDLE) {
            if (x > T(0.5)) state = ARMED;
        } else if (state == ARMED) {
            state = x > T(0.5) ? FIRING : IDLE;
            count += state == FIRING;
        } else if (state == FIRING) {
            if (x < T(-0.5)) state = RESTING, wait = 5;
            else area += x;
        } else if (--wait == 0) {
            state = IDLE;
        }
    }
    counts[i] = count, areas[i] = area;
}

template <typename T>
__global__ void garch(int n, int m, IN(T) omegas, IN(T) alphas, IN(T) betas, IN(T) returns, OUT(T) out) {
    int i = item();
    if (i >= n) return;
    T omega = omegas[i], alpha = alphas[i], beta = betas[i], variance = omega / (1 - alpha - beta), total = 0;
    for (int t = 0; t < m; t++) {
        T square = returns[t] * returns[t];
        total += log(variance) + square / variance;
        variance = omega + alpha * square + beta * variance;
    }
    out[i] = T(-0.5) * total;
}

template <typename T>
__global__ void diffuse(int rows, int columns, IN(T) u, OUT(T) out) {
    int j = item(), i = blockIdx.y * blockDim.y + threadIdx.y, at = i * columns + j;
    if (0 < i && i < rows - 1 && 0 < j && j < columns - 1)
        out[at] = u[at] + T(0.2) * (u[at - columns] + u[at + columns] + u[at - 1] + u[at + 1] - 4 * u[at]);
    else if (i < rows && j < columns)
        out[at] = u[at];
}

template <typename T>
__global__ void histogram(int n, IN(T) x, IN(T) weights, T* out) {
    __shared__ T bins[256];
    for (int k = threadIdx.x; k < 256; k += BLOCK) bins[k] = 0;
    __syncthreads();
    for (int i = item(); i < n; i += gridDim.x * BLOCK)
        if (0 <= x[i] && x[i] < 1) atomicAdd(&bins[int(x[i] * 256)], weights[i]);
    __syncthreads();
    for (int k = threadIdx.x; k < 256; k += BLOCK) atomicAdd(&out[k], bins[k]);
}

template <typename T>
__global__ void forest(
    int n, int features, int trees, IN(T) x, IN(int) roots, IN(int) feature, IN(T) threshold, IN(int) left,
    IN(int) right, IN(T) value, OUT(T) out
) {
    if (item() >= n) return;
    T total = 0;
    for (int tree = 0; tree < trees; tree++) {
        int node = roots[tree];
        while (left[node] >= 0)
            node = x[item() * features + feature[node]] <= threshold[node] ? left[node] : right[node];
        total += value[node];
    }
    out[item()] = total;
}
