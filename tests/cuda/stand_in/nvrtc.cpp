// A stand-in for NVRTC that compiles the kernels for the host, with g++ and device.h.

#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>
#include <string>

struct Program {
    std::string source, object, log;
};

enum Status { OK = 0, COMPILATION = 6 };

static std::string take_file(const std::string& path) {
    std::stringstream text;
    text << std::ifstream(path).rdbuf();
    unlink(path.c_str());
    return text.str();
}

// The source as it is, but for the file that device.h replaces, and with an export for each kernel.
static std::string for_host(const std::string& source) {
    std::string body, exports;
    std::stringstream lines(source);
    bool is_replaced = false;
    for (std::string line; std::getline(lines, line);) {
        if (line.rfind("#line", 0) == 0) is_replaced = line.find("hardware.cuh") != line.npos;
        if (!is_replaced) body += line + "\n";
        char threads[64], name[64];
        if (sscanf(line.c_str(), "KERNEL(%63[^)]) %63[^(]", threads, name) == 2) {
            exports += std::string("EXPORT_KERNEL(") + threads + ", " + name + ")\n";
        }
    }
    return "#include \"device.h\"\n" + body + exports;
}

extern "C" {

Status nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0, OK; }

const char* nvrtcGetErrorString(Status) { return "NVRTC_ERROR_COMPILATION"; }

Status nvrtcCreateProgram(Program** program, const char* source, const char*, int, const char**, const char**) {
    return *program = new Program{source, "", ""}, OK;
}

// A misaligned vector load, an index beyond a fixed array or a division by zero traps.
Status nvrtcCompileProgram(Program* program, int, const char**) {
    char folder[] = "/tmp/stepwatch-kernels-XXXXXX";
    if (!mkdtemp(folder)) return COMPILATION;
    std::string base = std::string(folder) + "/kernels";
    std::ofstream(base + ".cpp") << for_host(program->source);
    std::string command =
        "g++ -std=c++17 -O1 -shared -fPIC -fvisibility=hidden -fno-strict-aliasing -fno-math-errno -fno-plt "
        "-fsanitize=alignment,bounds,integer-divide-by-zero -fsanitize-undefined-trap-on-error "
        "-Itests/cuda/stand_in " + base + ".cpp -o " + base + ".so 2> " + base + ".log";
    bool compiled = system(command.c_str()) == 0;
    take_file(base + ".cpp");
    program->object = take_file(base + ".so");
    program->log = take_file(base + ".log");
    rmdir(folder);
    return compiled ? OK : COMPILATION;
}

Status nvrtcGetCUBINSize(Program* program, size_t* size) { return *size = program->object.size(), OK; }
Status nvrtcGetCUBIN(Program* program, char* to) { return program->object.copy(to, std::string::npos), OK; }
Status nvrtcGetProgramLogSize(Program* program, size_t* size) { return *size = program->log.size() + 1, OK; }
Status nvrtcGetProgramLog(Program* program, char* to) { return strcpy(to, program->log.c_str()), OK; }
Status nvrtcDestroyProgram(Program** program) { return delete *program, OK; }
}
