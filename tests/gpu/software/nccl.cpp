// The part of NCCL that lockstep calls, for f32. A message is a file in the folder that the job's id names.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace {
constexpr int INVALID_ARGUMENT = 4, IN_PROGRESS = 7, FLOAT32 = 7;

struct Id {
    char folder[128];
};

struct Communicator {
    std::filesystem::path folder;
    int ranks, rank;
    std::map<std::pair<int, int>, int> messages;

    std::filesystem::path next(int from, int to) {
        return folder / (std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(messages[{from, to}]++));
    }

    void send(const float *values, size_t count, int to) {
        std::filesystem::path path = next(rank, to), partial = path.string() + ".partial";
        std::ofstream(partial).write(reinterpret_cast<const char *>(values), count * sizeof(float));
        rename(partial, path);
    }

    void receive(float *values, size_t count, int from) {
        std::filesystem::path path = next(from, rank);
        while (!exists(path)) usleep(1000);
        if (file_size(path) != count * sizeof(float)) std::fputs("a send and its receive differ\n", stderr), std::abort();
        std::ifstream(path).read(reinterpret_cast<char *>(values), count * sizeof(float));
        remove(path);
    }
};

// A group's receives wait until all its sends are out.
thread_local std::vector<std::function<void()>> deferred;
} // namespace

extern "C" {
int ncclGetUniqueId(Id *id) {
    std::snprintf(id->folder, sizeof id->folder, "%s/messages-XXXXXX", std::getenv("SOFTWARE_KERNELS"));
    return mkdtemp(id->folder) ? 0 : INVALID_ARGUMENT;
}

int ncclCommInitRankConfig(Communicator **out, int ranks, Id id, int rank, void *) {
    *out = new Communicator{id.folder, ranks, rank, {}};
    return IN_PROGRESS;
}

int ncclCommGetAsyncError(Communicator *, int *status) { return *status = 0; }
int ncclCommAbort(Communicator *communicator) { return delete communicator, 0; }
const char *ncclGetErrorString(int) { return "an error of the stand-in NCCL"; }
int ncclGroupStart() { return 0; }

int ncclGroupEnd() {
    for (auto &receive : deferred) receive();
    deferred.clear();
    return IN_PROGRESS;
}

int ncclSend(const float *values, size_t count, int type, int to, Communicator *communicator) {
    communicator->send(values, count, to);
    return type == FLOAT32 ? 0 : INVALID_ARGUMENT;
}

int ncclRecv(float *values, size_t count, int type, int from, Communicator *communicator) {
    deferred.push_back([=] { communicator->receive(values, count, from); });
    return type == FLOAT32 ? 0 : INVALID_ARGUMENT;
}

int ncclReduce(const float *values, float *out, size_t count, int type, int operation, int root, Communicator *communicator) {
    communicator->send(values, count, root);
    if (communicator->rank == root) {
        deferred.push_back([=] {
            std::vector<float> term(count);
            for (int from = 0; from < communicator->ranks; from++) {
                communicator->receive(term.data(), count, from);
                for (size_t i = 0; i < count; i++) out[i] = from == 0 ? term[i] : out[i] + term[i];
            }
        });
    }
    return type == FLOAT32 && operation == 0 ? 0 : INVALID_ARGUMENT;
}
}
