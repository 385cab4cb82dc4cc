// Passes each kernel through the real NVRTC in $STAND_IN_NVRTC, and keeps its source in $STAND_IN_KERNELS.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <string>

namespace {
struct Program {
    void *real;
    std::string source;
};

template <class... Arguments> int real(const char *name, Arguments... arguments) {
    static void *library = dlopen(std::getenv("STAND_IN_NVRTC"), RTLD_NOW);
    return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...);
}
} // namespace

extern "C" {
int nvrtcCreateProgram(Program **out, const char *source, const char *name, int count, void *headers, void *names) {
    *out = new Program{nullptr, source};
    return real(__func__, &(*out)->real, source, name, count, headers, names);
}

// A kernel that has compiled once is not compiled again.
int nvrtcCompileProgram(Program *program, int count, const char **options) {
    std::filesystem::path done = std::getenv("STAND_IN_KERNELS");
    done /= std::to_string(std::hash<std::string>{}(program->source)) + ".cu";
    int status = exists(done) ? 0 : real(__func__, program->real, count, options);
    if (status == 0) std::ofstream(done) << program->source;
    return status;
}

int nvrtcGetProgramLogSize(Program *program, size_t *out) { return real(__func__, program->real, out); }
int nvrtcGetProgramLog(Program *program, char *out) { return real(__func__, program->real, out); }
int nvrtcGetPTXSize(Program *program, size_t *out) { return *out = program->source.size() + 1, 0; }
int nvrtcGetPTX(Program *program, char *out) { return std::strcpy(out, program->source.c_str()), 0; }
}
